"""On a server's PYTHONPATH, this makes the scheduler use the learned drafter whether or not it pays.

A tiny model's round is too quick for any drafter, and a busy machine's timings would decide what is tested.
"""

import sys

if "--model" in sys.orig_argv:
    from tf_actor.actors.scheduler.drafts.learned import LearnedDrafts

    def wanted_guesses(self, occasion):
        streams = [each for each, room in occasion.rooms.items() if room > 0][: self._seating.seats]
        longest = self._seating.drafting.longest
        return {each: min(1 + each.generated % 5, longest, occasion.rooms[each]) for each in streams}

    LearnedDrafts.wanted_guesses = wanted_guesses
