// Package fault defines the errors that every layer of rankmesh shares.
package fault

import (
	"errors"
	"fmt"
	"strings"
)

// The classes of error, for errors.Is.
var (
	ErrInvalidArgument = errors.New("invalid argument")
	ErrMismatch        = errors.New("ranks disagree")
	ErrPeerLost        = errors.New("peer lost")
	ErrAborted         = errors.New("aborted")
	ErrEvicted         = errors.New("evicted")
	ErrClosed          = errors.New("closed")
)

// An Error says what failed and who caused it.
type Error struct {
	// Class is one of the Err values, or the context's error if the caller
	// cancelled.
	Class error
	// Call names the failed call, such as `allreduce #12 "grads"`, if any.
	Call string
	// Epoch is the epoch in which it failed, or 0.
	Epoch int64
	// Rank and Name identify the rank at fault, in the world of that epoch.
	// They are -1 and "" if there is none.
	Rank int
	Name string
	// Detail gives the cause in words.
	Detail string

	_ struct{}
}

func (e *Error) Error() string {
	var b strings.Builder
	b.WriteString("rankmesh: ")
	if e.Call != "" {
		b.WriteString(e.Call + ": ")
	}
	fmt.Fprint(&b, e.Class)
	if e.Detail != "" {
		b.WriteString(": " + e.Detail)
	}
	return b.String()
}

// Unwrap returns the class.
func (e *Error) Unwrap() error { return e.Class }

// A SessionLostError is an eviction whose only cause is that a program has lost
// its own served rank. The program's state is as sound as it was.
type SessionLostError struct{ Eviction *Error }

func (e SessionLostError) Error() string { return e.Eviction.Error() }
func (e SessionLostError) Unwrap() error { return e.Eviction }

// New returns an error of the given class that blames no rank.
func New(class error, format string, args ...any) *Error {
	return &Error{Class: class, Rank: -1, Detail: fmt.Sprintf(format, args...)}
}

// Invalid returns an error of class ErrInvalidArgument.
func Invalid(format string, args ...any) error {
	return New(ErrInvalidArgument, format, args...)
}
