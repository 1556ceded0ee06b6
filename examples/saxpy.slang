// y = a * x + y
[shader("compute")][numthreads(256, 1, 1)]
void saxpy(uniform float a, uniform float* x, uniform float* y, uniform int n,
           uint3 thread : SV_DispatchThreadID) {
    let i = int(thread.x);
    if (i < n) y[i] = a * x[i] + y[i];
}
