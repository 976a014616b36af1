// Package bridge is the SDK as the Python package sees it through C.
//
// Whatever may block is a request, which runs in the background while Python
// waits for it in slices, so that Python's signal handlers get their turn.
// Python numbers the requests itself: it can then cancel one even if it was
// interrupted before the call that began it had returned. Collectives and
// messages have binary arguments, for speed, and all else is JSON.
//
// Go never calls into Python. A request that needs Python, such as a step that
// needs its compute function, hands an upcall to the thread that waits for it.
package bridge

import (
	"context"
	"encoding/json"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rankmesh/rankmesh/internal/backend"
	"github.com/rankmesh/rankmesh/internal/fault"
)

// A Status is where a request stands.
type Status int

const (
	Done     Status = iota // it has succeeded with no value, or is unknown
	Pending                // it is still running
	Answered               // it is over, and Message has its value or error
	Calling                // Message has an upcall, which awaits Reply
)

// handles holds what Python refers to by number: its requests from 1 up, and
// communicators, groups and streams from -1 down.
var (
	handles    sync.Map
	lastHandle atomic.Int64
)

func newHandle(v any) int64 {
	id := lastHandle.Add(-1)
	handles.Store(id, v)
	return id
}

func lookup[T any](id int64) (T, error) {
	stored, _ := handles.Load(id)
	v, ok := stored.(T)
	if !ok {
		return v, fault.New(fault.ErrClosed, "the communicator or group is closed")
	}
	return v, nil
}

type request struct {
	backend.Request
	cancel context.CancelCauseFunc
	// value returns the result of a request that has succeeded. It may be nil.
	value   func() any
	upcalls upcalls
	serving atomic.Pointer[upcall]
}

// Wait waits for at most d until a request is over or needs Python.
func Wait(id int64, d time.Duration) Status {
	r, err := lookup[*request](id)
	if err != nil {
		return Done
	}
	return r.wait(d)
}

func (r *request) wait(d time.Duration) Status {
	if r.serving.Load() != nil {
		return Calling
	}
	if !r.over() {
		if d <= 0 {
			return Pending
		}
		timer := time.NewTimer(d)
		defer timer.Stop()
		select {
		case <-r.Done():
		case u := <-r.upcalls:
			r.serving.Store(u)
			return Calling
		case <-timer.C:
			return Pending
		}
	}
	if r.value == nil && r.Wait() == nil {
		return Done
	}
	return Answered
}

func (r *request) over() bool {
	select {
	case <-r.Done():
		return true
	default:
		return false
	}
}

// Message returns the JSON that goes with the status Answered or Calling.
func Message(id int64) []byte {
	var m struct {
		Upcall *upcall  `json:"upcall,omitempty"`
		Error  *failure `json:"error,omitempty"`
		Value  any      `json:"value"`
	}
	if r, err := lookup[*request](id); err != nil {
		m.Error = describeError(err)
	} else if m.Upcall = r.serving.Load(); m.Upcall == nil {
		if m.Error = describeError(r.Wait()); m.Error == nil && r.value != nil {
			m.Value = r.value()
		}
	}
	text, _ := json.Marshal(m) // plain data always marshals
	return text
}

// Cancel gives a request up. It still has to be waited for.
func Cancel(id int64, reason string) {
	if r, err := lookup[*request](id); err == nil {
		r.cancel(errors.New(reason))
	}
}

// Release forgets a handle. It keeps a request that is still running, and
// returns Pending, since Python must then keep its buffers.
func Release(id int64) Status {
	if r, err := lookup[*request](id); err == nil && !r.over() {
		return Pending
	}
	handles.Delete(id)
	return Done
}

// An upcall is a piece of work that Go asks of Python.
type upcall struct {
	Name  string `json:"name"`
	Value any    `json:"value"`
	reply chan string
}

type upcalls chan *upcall

// errRaised stands for an exception, which Python has kept to raise again.
var errRaised = errors.New("an exception in Python")

// errCallFailed stands for an exception that a failed call has caused.
var errCallFailed = errors.New("a call failed")

// call blocks until Python has done the work, and decodes its result, if any.
func (c upcalls) call(name string, value, result any) error {
	u := &upcall{Name: name, Value: value, reply: make(chan string, 1)}
	c <- u
	reply := struct {
		Value      any
		Error      string
		CallFailed bool
	}{Value: result}
	switch err := json.Unmarshal([]byte(<-u.reply), &reply); {
	case err != nil:
		return fault.Invalid("Python's answer to %s: %v", name, err)
	case reply.CallFailed:
		return errors.Join(errCallFailed, raised(reply.Error))
	case reply.Error != "":
		return raised(reply.Error)
	}
	return nil
}

// raised is an exception's text, which other ranks get to see.
type raised string

func (e raised) Error() string { return string(e) }
func (raised) Unwrap() error   { return errRaised }

// Reply answers the upcall that Wait has reported, if there is one.
func Reply(id int64, text string) {
	if r, err := lookup[*request](id); err == nil {
		if u := r.serving.Swap(nil); u != nil {
			u.reply <- text
		}
	}
}
