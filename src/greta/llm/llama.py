from greta.llm.model import Inputs
from greta.llm.model import Model as Llama

__all__ = ["Inputs", "Llama"]
