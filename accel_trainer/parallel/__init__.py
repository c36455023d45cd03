"""How the processes are started and arranged, and how a model is replicated or sharded over them."""
