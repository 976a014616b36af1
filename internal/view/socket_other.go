//go:build !linux

package view

import "errors"

// HaveSocketCalls reports whether Read, Vector and Readable work here.
const HaveSocketCalls = false

// Read is for Linux only.
func Read(uintptr, []byte) (int, error) { return 0, errors.ErrUnsupported }

// Vector is for Linux only.
type Vector struct{}

// Write is for Linux only.
func (*Vector) Write(uintptr, [][]byte) (int, error) { return 0, errors.ErrUnsupported }

// Readable is for Linux only.
func Readable(uintptr) bool { return false }

// Yield is for Linux only.
func Yield() {}
