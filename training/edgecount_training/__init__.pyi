from .api.distillation import DistilResult as DistilResult, check_distillation as check_distillation, distil as distil
from .api.evaluation import EvaluationResult as EvaluationResult, evaluate as evaluate
from .api.training import TrainResult as TrainResult, train as train
