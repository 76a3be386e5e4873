"""The joint choice over torch and the projects. It reads pages only through the query's finders."""
