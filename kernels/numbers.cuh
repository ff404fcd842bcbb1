// Element types and conversions. NVRTC has no headers, so these go through PTX.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

#define DG_INLINE __device__ __forceinline__

enum Type : int { kBf16, kFp16, kFp32, kFp8 };  // only the tensor cores read the last

constexpr int size_of(Type type) { return type == kFp32 ? 4 : 2; }

// Rounds two values to a 16-bit type; `low` lands at the lower address.
template <Type type>
DG_INLINE u32 pack(float low, float high) {
    u32 bits;
#if __CUDA_ARCH__ >= 800
    if constexpr (type == kBf16)
        asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
    else
        asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
#else
    auto round = [](float value) -> u32 {
        if constexpr (type == kBf16) {
            const u32 wide = __float_as_uint(value);
            return value != value ? 0x7fff : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
        } else {
            u16 half;
            asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(value));
            return half;
        }
    };
    bits = round(low) | round(high) << 16;
#endif
    return bits;
}

template <Type type>
DG_INLINE float widen(u16 bits) {
    if constexpr (type == kBf16) {
        return __uint_as_float(u32(bits) << 16);
    } else {
        float value;
        asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
        return value;
    }
}

template <Type type>
DG_INLINE float load_element(const u8* address) {
    if constexpr (type == kFp32)
        return *reinterpret_cast<const float*>(address);
    else
        return widen<type>(*reinterpret_cast<const u16*>(address));
}

// The same for a run-time type, with no branch. What is not `wanted` is zero.
DG_INLINE u32 load_bits(const u8* address, Type type, bool wanted) {
    u32 bits = 0;
    asm volatile(
        "{ .reg .pred wide, narrow; setp.ne.u32 wide, %2, 0; setp.ne.u32 narrow, %3, 0;\n"
        "@wide ld.global.u32 %0, [%1]; @narrow ld.global.u16 %0, [%1]; }"
        : "+r"(bits)
        : "l"(address), "r"(u32(wanted && type == kFp32)), "r"(u32(wanted && type != kFp32)));
    return bits;
}

DG_INLINE float from_bits(u32 bits, Type type) {
    return type == kFp16 ? widen<kFp16>(bits) : __uint_as_float(type == kBf16 ? bits << 16 : bits);
}

template <Type type>
DG_INLINE void store_element(u8* address, float value) {
    if constexpr (type == kFp32)
        *reinterpret_cast<float*>(address) = value;
    else
        *reinterpret_cast<u16*>(address) = u16(pack<type>(value, 0));
}

// `count` neighbouring elements, aligned so that they move in the widest accesses.
template <Type type, int count>
struct alignas(count* size_of(type) < 16 ? count * size_of(type) : 16) Vector {
    u32 words[count * size_of(type) / 4];

    DG_INLINE float get(int index) const {
        if constexpr (type == kFp32)
            return __uint_as_float(words[index]);
        else
            return widen<type>(u16(words[index / 2] >> index % 2 * 16));
    }

    static DG_INLINE Vector rounded(const float (&values)[count]) {
        Vector vector;
#pragma unroll
        for (int i = 0; i < count * size_of(type) / 4; ++i) {
            if constexpr (type == kFp32)
                vector.words[i] = __float_as_uint(values[i]);
            else
                vector.words[i] = pack<type>(values[2 * i], values[2 * i + 1]);
        }
        return vector;
    }
};

// Magnitudes order as these bits do, with NaN on top.
DG_INLINE u32 magnitude_bits(float value) { return __float_as_uint(value) & 0x7fffffff; }

template <Type type>
struct TypeTag {
    static constexpr Type value = type;
};

// Turns a run-time type into a compile-time one.
template <class Body>
DG_INLINE void with_type(Type type, Body body) {
    if (type == kBf16)
        body(TypeTag<kBf16>{});
    else if (type == kFp16)
        body(TypeTag<kFp16>{});
    else
        body(TypeTag<kFp32>{});
}
