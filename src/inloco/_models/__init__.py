"""What the front ends for model files share: blocks of nodes, the walk over them, and graph breaks."""
