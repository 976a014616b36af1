// Package unsafeslice reinterprets slices without copying them.
// Element types must hold no pointers.
package unsafeslice

import "unsafe"

// Bytes returns the memory of s.
func Bytes[T any](s []T) []byte {
	var zero T
	return unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(s))), len(s)*int(unsafe.Sizeof(zero)))
}

// As returns the whole elements in b, which must be aligned for T.
func As[T any](b []byte) []T {
	var zero T
	size := int(unsafe.Sizeof(zero))
	if size == 0 || len(b) < size {
		return nil
	}
	return unsafe.Slice((*T)(unsafe.Pointer(unsafe.SliceData(b))), len(b)/size)
}

// Addr returns the address at which b starts. A stack may move, so compare
// only addresses of memory that has escaped to the heap.
func Addr(b []byte) uintptr {
	return uintptr(unsafe.Pointer(unsafe.SliceData(b)))
}

// Overlap reports whether a and b share a byte.
func Overlap(a, b []byte) bool {
	return len(a) > 0 && len(b) > 0 &&
		Addr(a) < Addr(b)+uintptr(len(b)) && Addr(b) < Addr(a)+uintptr(len(a))
}
