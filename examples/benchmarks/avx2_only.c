/* Makes a newer x86-64 chip look like one with AVX2 and no VNNI, to tunecli and its peers alike.
 *
 *     cc -O2 -shared -fPIC examples/benchmarks/avx2_only.c -o avx2_only.so
 *     LD_PRELOAD=$PWD/avx2_only.so python examples/benchmarks/precision.py quantised resnet50.onnx
 *
 * ONNX Runtime has no setting for that. Linux can make CPUID fault in one process, where the chip
 * lists `cpuid_fault` in /proc/cpuinfo. The handler then answers without the newer features.
 */
#define _GNU_SOURCE
#include <asm/prctl.h>
#include <cpuid.h>
#include <dlfcn.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { CPUID_OPCODE = 0xa20f, EXTENDED_FEATURES = 7 };
static int (*set_action)(int, const struct sigaction *, struct sigaction *);

static long allow_cpuid(int allowed) { return syscall(SYS_arch_prctl, ARCH_SET_CPUID, allowed); }

static void answer(int number, siginfo_t *info, void *context) {
    greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
    if (info->si_code != SI_KERNEL || *(unsigned short *)registers[REG_RIP] != CPUID_OPCODE) {
        signal(number, SIG_DFL);
        return;
    }
    unsigned leaf = registers[REG_RAX], subleaf = registers[REG_RCX], a, b, c, d;
    allow_cpuid(1);
    __cpuid_count(leaf, subleaf, a, b, c, d);
    allow_cpuid(0);
    if (leaf == EXTENDED_FEATURES) {
        b &= subleaf ? 0 : bit_FSGSBASE | bit_BMI | bit_AVX2 | bit_BMI2 | bit_ADX;
        a = c = d = 0;
    }
    registers[REG_RAX] = a, registers[REG_RBX] = b, registers[REG_RCX] = c, registers[REG_RDX] = d;
    registers[REG_RIP] += 2;
}

/* Python's faulthandler would take the signal over. */
int sigaction(int number, const struct sigaction *action, struct sigaction *old) {
    if (!set_action) set_action = dlsym(RTLD_NEXT, "sigaction");
    return set_action(number, number == SIGSEGV ? NULL : action, old);
}

__attribute__((constructor)) static void start(void) {
    sigaction(SIGSEGV, NULL, NULL);
    set_action(SIGSEGV, &(struct sigaction){.sa_sigaction = answer, .sa_flags = SA_SIGINFO}, NULL);
    if (allow_cpuid(0)) {
        perror("This machine cannot make CPUID fault");
        exit(1);
    }
}
