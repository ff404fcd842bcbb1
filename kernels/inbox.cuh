// Vectors that announce themselves. An inbox is filled with a marker, a reader waits until the
// marker is gone, and puts it back. So a vector needs no flag or fence, and one trip over the link.
#pragma once
#include "flags.cuh"

// A NaN in every type, as in distgemm/comm/mapped.py. Data that equals it travels as another NaN.
constexpr u64 kVacant = 0xffa57fb3ffa57fb3;

// Each half is a single access, so each says for itself whether it has come.
struct alignas(16) Parcel {
    u64 low, high;

    DG_INLINE bool has_come() const { return low != kVacant && high != kVacant; }

    DG_INLINE Parcel unlike_marker() const {
        return {low ^ (low == kVacant), high ^ (high == kVacant)};
    }

    template <Type type>
    DG_INLINE auto values() const {
        using Values = Vector<type, 16 / size_of(type)>;
        return Values{{u32(low), u32(low >> 32), u32(high), u32(high >> 32)}};
    }

    template <class Values>
    static DG_INLINE Parcel of(const Values& values) {
        const u32(&words)[4] = values.words;
        return {u64(words[1]) << 32 | words[0], u64(words[3]) << 32 | words[2]};
    }
};

DG_INLINE Parcel peek_parcel(const u8* address) {
    Parcel parcel;
    asm volatile("ld.relaxed.sys.global.v2.u64 {%0, %1}, [%2];"
                 : "=l"(parcel.low), "=l"(parcel.high)
                 : "l"(address)
                 : "memory");
    return parcel;
}

DG_INLINE void post_parcel(u8* address, Parcel parcel) {
    asm volatile("st.relaxed.sys.global.v2.u64 [%0], {%1, %2};" ::"l"(address), "l"(parcel.low),
                 "l"(parcel.high)
                 : "memory");
}

DG_INLINE void vacate(u8* address) { post_parcel(address, {kVacant, kVacant}); }
