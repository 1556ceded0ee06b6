"""Back ends behind one protocol, `protocol.Driver`. No driver knows what an op is."""
