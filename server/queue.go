package server

import "sync"

// A queue runs one communicator's calls in order. A blocking call that finds it
// idle runs on the caller's goroutine; others get a goroutine that lasts until
// the queue is empty.
type queue struct {
	mu      sync.Mutex
	busy    bool
	waiting []func()
	closed  error
	idle    chan struct{} // made by close, and closed once nothing runs
}

// acquire takes the queue if it is open and idle. release gives it back.
func (q *queue) acquire() bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	ok := !q.busy && q.closed == nil
	q.busy = q.busy || ok
	return ok
}

func (q *queue) release() {
	if next := q.next(); next != nil {
		go q.work(next)
	}
}

// add queues a call, or returns why the queue is closed.
func (q *queue) add(call func()) error {
	q.mu.Lock()
	defer q.mu.Unlock()
	switch {
	case q.closed != nil:
		return q.closed
	case q.busy:
		q.waiting = append(q.waiting, call)
	default:
		q.busy = true
		go q.work(call)
	}
	return nil
}

func (q *queue) work(call func()) {
	for ; call != nil; call = q.next() {
		call()
	}
}

// next returns the call to run next, or nil after marking the queue idle.
func (q *queue) next() func() {
	q.mu.Lock()
	defer q.mu.Unlock()
	if len(q.waiting) > 0 {
		call := q.waiting[0]
		q.waiting[0], q.waiting = nil, q.waiting[1:]
		return call
	}
	q.busy = false
	if q.idle != nil {
		close(q.idle)
	}
	return nil
}

// close refuses further calls, and returns a channel that closes once those in
// the queue have run.
func (q *queue) close(reason error) <-chan struct{} {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.closed = reason
	if q.idle == nil {
		q.idle = make(chan struct{})
		if !q.busy {
			close(q.idle)
		}
	}
	return q.idle
}
