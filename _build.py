"""Puts agent_torch.pth at the top of site-packages, which setuptools has no option for."""

from setuptools.command.build_py import build_py


class BuildPy(build_py):
    def run(self):
        super().run()
        # An editable install packs the install folder and ignores the build folder.
        top = self.get_finalized_command("install").install_lib if self.editable_mode else self.build_lib
        self.mkpath(top)
        self.copy_file("agent_torch.pth", top)
