"""Models in worker processes, and OpenAI's API in front of them."""

from greta.serve.cluster import ray_app
from greta.serve.link import WorkerLost
from greta.serve.pool import WorkerPool
from greta.serve.worker import Worker

__all__ = ["Worker", "WorkerLost", "WorkerPool", "ray_app"]
