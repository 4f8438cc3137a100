from .adapter import (
    MIN_VALIDATED_F1 as MIN_VALIDATED_F1,
    Adaptation as Adaptation,
    adapt_model as adapt_model,
    check_parent as check_parent,
)
from .examples import Example as Example, ExampleSet as ExampleSet
from .readers import read_examples as read_examples
from .report import ImageCount as ImageCount, ValidationReport as ValidationReport
