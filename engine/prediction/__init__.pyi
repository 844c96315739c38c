from .batch import predict_files as predict_files
from .ending import conclude as conclude
from .loading import load_network as load_network
from .network import Network as Network
from .plan import Products as Products
from .plan import Report as Report
from .predictor import Predictor as Predictor
