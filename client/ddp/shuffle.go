package ddp

import "math/bits"

// A shuffle is a pseudorandom permutation of 0 to n-1 that needs no table: a
// Feistel network permutes the numbers below a power of four, and is applied
// again until its result is below n.
type shuffle struct {
	n, key uint64
	half   int // bits in each half of a number
}

func newShuffle(n int, key uint64) shuffle {
	return shuffle{n: uint64(n), key: key, half: max(2, (bits.Len(uint(n-1))+1)/2)}
}

func (s shuffle) at(i int) int {
	mask := uint64(1)<<s.half - 1
	for x := uint64(i); ; {
		left, right := x>>s.half, x&mask
		for round := range uint64(8) {
			left, right = right, left^mix(s.key^(round<<32|right))&mask
		}
		if x = left<<s.half | right; x < s.n {
			return int(x)
		}
	}
}

// mix is the output function of SplitMix64.
func mix(x uint64) uint64 {
	x += 0x9e3779b97f4a7c15
	x = (x ^ x>>30) * 0xbf58476d1ce4e5b9
	x = (x ^ x>>27) * 0x94d049bb133111eb
	return x ^ x>>31
}
