//go:build !linux

package rawsock

import "errors"

// HaveSocketCalls reports whether Read, Vector and PollSet work here.
const HaveSocketCalls = false

// Read is for Linux only.
func Read(uintptr, []byte) (int, error) { return 0, errors.ErrUnsupported }

// Vector is for Linux only.
type Vector struct{}

// Read is for Linux only.
func (*Vector) Read(uintptr, [][]byte) (int, error) { return 0, errors.ErrUnsupported }

// Write is for Linux only.
func (*Vector) Write(uintptr, [][]byte) (int, error) { return 0, errors.ErrUnsupported }

// MaxPolled is the most sockets in a PollSet.
const MaxPolled = 1

// PollSet is for Linux only.
type PollSet struct{}

// Add is for Linux only.
func (*PollSet) Add(uintptr, bool) {}

// Ask is for Linux only.
func (*PollSet) Ask() bool { return false }

// Answer is for Linux only.
func (*PollSet) Answer(int) (readable, writable bool) { return false, false }

// Yield is for Linux only.
func Yield() {}
