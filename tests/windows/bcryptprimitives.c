// Rust's standard library, and so blake3, takes random bytes from a library that Wine 8 lacks.

int SystemFunction036(void* bytes, unsigned long count);  // RtlGenRandom, in advapi32.

__declspec(dllexport) int ProcessPrng(void* bytes, unsigned long long count) {
  return SystemFunction036(bytes, (unsigned long)count) & 0xFF;
}

int _DllMainCRTStartup(void* module, unsigned long reason, void* reserved) {
  return 1;
}
