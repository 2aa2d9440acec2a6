"""Describe a call to the tool without making it."""


def explained(fn, *args, baseline=None, grad=False):
    return "explain", (fn, *args), {"baseline": baseline, "grad": grad}


def matched(fn, reference, *args, dtypes=None, grad=False):
    return "assert_matches", (fn, reference, *args), {"dtypes": dtypes, "grad": grad}
