"""Does a model believe its documents or its memory? After Kortukov et al., COLM 2024."""
