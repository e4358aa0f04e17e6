"""The one way from a checkpoint into a model. `load_checkpoint`, `load_model` and `load_optimizer` all take it.

1. Source: `sources.read_checkpoint` opens any container, or a converted folder, as lazy tensors under their own keys.
2. Names: each variable of the model gets a tensor in its own layout. `names.py` follows TE's modules and the user's
   `rename`. For a `LanguageModel`, its family or Megatron's table says where each key goes.
3. Plan: a `LoadPlan` collects the changes, and everything that does not fit. `load_adam.py` adds Adam's state.
4. Fill: if all fits, the plan reads the tensors and `fill.py` puts them on the devices. Only then do variables change.
"""
