"""Publishing and deployment: model cards, Hub uploads, the endpoint handler, the server, ONNX export, the demo."""
