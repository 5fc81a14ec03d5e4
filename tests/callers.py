"""Stand-ins for the callers of a `Scheduler`, so that it can be tested with no server."""


class RecordingListener:
    is_cancelled, outcome, tokens = False, None, 0

    def hear(self, piece, tokens):
        self.tokens = tokens
        return not self.is_cancelled

    def end(self, outcome):
        self.outcome = outcome

    finish = end


def submit(scheduler, decoder, request, decoding, scope=None):
    scheduler.add(decoder.prompt(request), decoding, caller := RecordingListener(), request.weights, scope)
    return caller
