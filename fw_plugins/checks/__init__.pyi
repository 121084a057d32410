from .binarization import AttackCheck as AttackCheck
from .binarization import check_attack as check_attack
from .diagnosis import Diagnosis as Diagnosis
from .diagnosis import diagnose as diagnose
