// Two streams, events and a graph in CUDA. two_streams.py is the same program in greta.
//
//     nvcc examples/two_streams.cu -o two_streams && ./two_streams
#include <cstdio>
#include <cstdlib>
#include <initializer_list>

#define CHECK(call)                                                      \
  if (const cudaError_t status = (call)) {                               \
    std::fprintf(stderr, "%s: %s\n", #call, cudaGetErrorString(status)); \
    std::exit(1);                                                        \
  }

constexpr int kSize = 4096, kBlock = 256, kSteps = 5;

__global__ void scale(const float* x, float factor, float* out) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  out[i] = x[i] * factor;
}

__global__ void shift(const float* x, float amount, float* out) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  out[i] = x[i] + amount;
}

__global__ void add(const float* a, const float* b, float* out) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  out[i] = a[i] + b[i];
}

int main() {
  constexpr size_t kBytes = kSize * sizeof(float);
  float *host, *x, *doubled, *shifted;
  CHECK(cudaMallocHost(&host, kBytes));
  for (float** buffer : {&x, &doubled, &shifted}) CHECK(cudaMalloc(buffer, kBytes));
  for (int i = 0; i < kSize; i++) host[i] = i;

  cudaStream_t first, second;
  cudaEvent_t fork, join, start, end;
  for (auto* stream : {&first, &second}) {
    CHECK(cudaStreamCreateWithFlags(stream, cudaStreamNonBlocking));
  }
  for (auto* event : {&fork, &join, &start, &end}) CHECK(cudaEventCreate(event));

  // One step is x = 2x + (x + 1), with a stream for each term.
  cudaGraph_t captured;
  cudaGraphExec_t step;
  CHECK(cudaStreamBeginCapture(first, cudaStreamCaptureModeGlobal));
  CHECK(cudaEventRecord(fork, first));
  CHECK(cudaStreamWaitEvent(second, fork));
  scale<<<kSize / kBlock, kBlock, 0, first>>>(x, 2, doubled);
  shift<<<kSize / kBlock, kBlock, 0, second>>>(x, 1, shifted);
  CHECK(cudaEventRecord(join, second));
  CHECK(cudaStreamWaitEvent(first, join));
  add<<<kSize / kBlock, kBlock, 0, first>>>(doubled, shifted, x);
  CHECK(cudaStreamEndCapture(first, &captured));
  CHECK(cudaGraphInstantiate(&step, captured));

  CHECK(cudaMemcpyAsync(x, host, kBytes, cudaMemcpyDefault, first));
  CHECK(cudaEventRecord(start, first));
  for (int i = 0; i < kSteps; i++) CHECK(cudaGraphLaunch(step, first));
  CHECK(cudaEventRecord(end, first));
  CHECK(cudaMemcpyAsync(host, x, kBytes, cudaMemcpyDefault, first));
  CHECK(cudaStreamSynchronize(first));

  float milliseconds;
  CHECK(cudaEventElapsedTime(&milliseconds, start, end));
  std::printf("first %.0f, last %.0f\n%.3f ms\n", host[0], host[kSize - 1], milliseconds);
}
