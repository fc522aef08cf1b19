#pragma once

// LibTorch exports ProcessGroupGloo, but its packages lack the Gloo headers that this class's own
// header includes. The files in this folder declare just enough to parse that header. Nothing may
// be called through them, and only backends/gloo.cpp sees them.
