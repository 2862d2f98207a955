"""Where drafts come from, one file each."""

from paradraft.speculation.interface import DraftSource
from paradraft.speculation.sources.lookup import Lookup
from paradraft.speculation.sources.markup import CallMarkup
from paradraft.speculation.sources.prediction import Prediction
from paradraft.speculation.sources.suffix import PastAnswers

# They compete with the neural drafter for each sequence, and a grammar cuts the winner.
LOCAL_SOURCES: list[type[DraftSource]] = [Prediction, CallMarkup, Lookup, PastAnswers]
