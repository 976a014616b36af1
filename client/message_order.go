package client

import (
	"context"
	"slices"
	"sync"
	"time"
)

// messageOrder keeps sends and receives in the order in which the program
// started them, although nonblocking ones reach the backend from goroutines of
// their own. Only those that could compete for a message wait for each other.
type messageOrder struct {
	mu   sync.Mutex
	open []*turn
}

// A turn is a message's place in the order.
type turn struct {
	message
	after []<-chan struct{}
	over  chan struct{}
}

func (m message) competesWith(other message) bool {
	switch {
	case m.direction != other.direction, m.peer == NoRank, other.peer == NoRank:
		return false
	case m.direction == outgoing:
		return m.peer == other.peer // whatever the tags, as the receiver may use AnyTag
	}
	return (m.peer == other.peer || m.peer == AnySource || other.peer == AnySource) &&
		(m.tag == other.tag || m.tag == AnyTag || other.tag == AnyTag)
}

func (o *messageOrder) idle() bool {
	o.mu.Lock()
	defer o.mu.Unlock()
	return len(o.open) == 0
}

func (o *messageOrder) enter(m message) *turn {
	o.mu.Lock()
	defer o.mu.Unlock()
	t := &turn{message: m, over: make(chan struct{})}
	for _, earlier := range slices.Backward(o.open) {
		if !m.competesWith(earlier.message) {
			continue
		}
		t.after = append(t.after, earlier.over)
		if m.direction == outgoing || (m.peer == earlier.peer && m.tag == earlier.tag) {
			break // it waits for all the rest
		}
	}
	o.open = append(o.open, t)
	return t
}

// wait returns early if ctx ends, and leaves it to the backend to fail the call.
func (t *turn) wait(ctx context.Context) {
	for _, over := range t.after {
		select {
		case <-over:
		case <-ctx.Done():
		}
	}
}

// leave lets later messages go ahead. It is called once the backend has given
// the message its place, and again when the message is complete.
func (o *messageOrder) leave(t *turn) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if i := slices.Index(o.open, t); i >= 0 {
		o.open = slices.Delete(o.open, i, i+1)
		close(t.over)
	}
}

// flushLimit bounds flush, for a backend that takes sends only one by one.
const flushLimit = 5 * time.Second

// flush waits until the backend has the sends that were started, so that
// closing it delivers them.
func (o *messageOrder) flush() {
	o.mu.Lock()
	open := slices.Clone(o.open)
	o.mu.Unlock()
	limit := time.After(flushLimit)
	for _, t := range open {
		if t.direction == incoming {
			continue
		}
		select {
		case <-t.over:
		case <-limit:
			return
		}
	}
}
