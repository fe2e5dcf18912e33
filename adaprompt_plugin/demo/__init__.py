from .components import DemoCLIP, DemoDigits

__all__ = ['DemoCLIP', 'DemoDigits']
