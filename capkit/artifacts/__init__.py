"""Exports: writing their graphs and engines, checking them against torch, and finding them again.

manifest        describes an export, and opens its files
cache           finds a model's graphs, in the cache or in an export that was made here
on_demand       makes the missing ones into the cache
folder          writes an export folder safely
graphs          traces a model's stages into ONNX graphs
shipped         reads the traces that come with capkit, and fills in their weights
optimize        turns a trace into the graph of one precision
rotation        prepares a SigLIP tower's graph for int8
verify          checks any runtime against what torch computes
engines         builds TensorRT engines from the graphs
engine_trial    checks and times engines in a process of their own
engine_choice   finds the engines that may run on this machine
first_use       remembers which GPU paths passed or failed here
extractor_spec  remembers an extractor's description
"""
