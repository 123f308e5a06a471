/* A plain read loop: the sum of a buffer on the given threads. Prints the median bytes/s. */
#include <omp.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

enum { SAMPLES = 41 };

static int ascending(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

int main(int argc, char **argv) {
    if (argc != 3) return fprintf(stderr, "usage: read_loop BYTES THREADS\n"), 2;
    size_t count = strtoull(argv[1], NULL, 10) / sizeof(uint64_t);
    omp_set_num_threads(atoi(argv[2]));
    uint64_t *words = malloc(count * sizeof *words), sum = 0;
    if (!words) return fprintf(stderr, "out of memory\n"), 1;
#pragma omp parallel for
    for (size_t i = 0; i < count; i++) words[i] = i * 0x9E3779B97F4A7C15u;

    double seconds[SAMPLES];
    for (int sample = 0; sample < SAMPLES; sample++) {
        double start = omp_get_wtime();
#pragma omp parallel for reduction(+ : sum)
        for (size_t i = 0; i < count; i++) sum += words[i];
        seconds[sample] = omp_get_wtime() - start;
    }
    qsort(seconds, SAMPLES, sizeof *seconds, ascending);
    /* The sum is printed so that the loop is not compiled away. */
    printf("%.0f %llu\n", count * sizeof *words / seconds[SAMPLES / 2], (unsigned long long)sum);
    return 0;
}
