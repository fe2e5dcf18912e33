from .open_clip import OpenCLIP

__all__ = ['OpenCLIP']
