"""What every engine and every operation is expressed in.

Vocabulary:

slot
    A parameter as one rank holds it. Adapters make slots.
entry
    A parameter of the unsplit model, known to every rank. It has a slot on the ranks that hold some of it.
placement
    Which elements of a parameter a local tensor holds.
piece
    A local tensor, its placement and its scale. An entry's value is the sum of its pieces over all ranks, with
    replicas counted once.
reduced
    An entry is reduced when each rank has at most one piece of it, and that piece holds final values.
source
    Where pieces come from: an engine's gradients, its weights, or a snapshot.
call
    One collective request, which all ranks agree on before any data moves.
"""
