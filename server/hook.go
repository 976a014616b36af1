package server

import (
	"context"
	"time"
)

// CallInfo describes one call to a [Hook].
type CallInfo struct {
	// Collective is a name such as "allreduce", or "send" or "recv".
	Collective, Algorithm, Label, Type, Op string
	// Comm identifies the communicator, alike on all its ranks. Seq is the
	// call's number there, from 1; it is 0 for a send or a receive.
	Comm, Seq uint64
	Epoch     int64
	// Rank and Size are the caller's on that communicator.
	Rank, Size int
	// SendBytes and RecvBytes are the lengths of the caller's buffers.
	SendBytes, RecvBytes int

	_ struct{}
}

// A Hook sees every call whose arguments were accepted begin and end. Its
// methods run on the call's goroutine, concurrently for different
// communicators, and must not make calls of their own.
type Hook interface {
	// Begin returns the context that End will get.
	Begin(ctx context.Context, call CallInfo) context.Context
	End(ctx context.Context, call CallInfo, elapsed time.Duration, err error)
}
