"""Users' files as documents, and what a document asks of the stack."""
