package transport

import (
	"context"
	"math"
	"runtime"
	"time"

	"github.com/rankmesh/rankmesh/internal/cpuquota"
	"github.com/rankmesh/rankmesh/internal/rawsock"
)

// A call polls for a moment before it sleeps, because waking a thread takes longer
// than a small message does. It gives its core to anyone who wants it.
const (
	// memoryLooks is how often shared memory is read before any system call: about
	// as long as a peer on another core takes to answer.
	memoryLooks = 200
	// A yield that takes ranThread has run another thread, as when ranks outnumber
	// cores. The peer may need this very core, so the next briefPolls look only briefly.
	ranThread  = 3 * time.Microsecond
	briefLooks = 8
	briefPolls = 4
	// pollFor covers a large chunk on a fast network. A longer wait dwarfs the cost
	// of waking a thread.
	pollFor = time.Millisecond
	// quotaPollFor is about what sleeping and waking cost in CPU time. More would
	// use up a container's quota, and then all of it would pause.
	quotaPollFor = 20 * time.Microsecond
	// After so many misses a poll looks at its other paths and lets goroutines run.
	serveEvery = 32
	// If another goroutine then runs for ranAnother, the next sharedPolls let it
	// run at once: it may be the rank that is awaited.
	ranAnother  = 5 * time.Microsecond
	sharedPolls = 64
	// crowded is how late a poll must end to show that other work holds on to the
	// core. A thread that sleeps instead is woken ahead of such work.
	crowded = 2 * pollFor
	maxRest = 256

	// A brief poll is counted in misses and not in time, since ranks may share the core.
	briefMisses = 8
	anyMisses   = math.MaxInt
)

var clockStart = time.Now()

// now reads only the monotonic clock, which takes half as long as time.Now.
func now() time.Duration { return time.Since(clockStart) }

// A goal is what a call waits for: that a ticket has left or, if it is 0, that a
// chunk has come on the stream or on any other that is wanted.
type goal struct {
	stream *Stream
	ticket uint64
}

func (g goal) reached() bool {
	s := g.stream
	if g.ticket > 0 {
		return s.sent >= g.ticket || s.refused
	}
	return s.channel.news || s.inbox.len() > 0 && s.channel.serve == nil || s.Exhausted() && s.channel.serve == nil
}

func (g goal) polling() Polling {
	if g.ticket > 0 {
		if g.stream.paths[0].outbox.len() > 0 {
			return g.stream.paths[0].polling
		}
		return g.stream.writing.polling
	}
	return g.stream.reading.polling
}

// try does the I/O that is likeliest to reach a goal, and reports whether it has.
func (c *Channel) try(g goal) bool {
	c.flush()
	if s := g.stream; s.inbox.len() == 0 && !g.reached() {
		s.reading.read() // a sender too, since the peer may wait for that before it reads
	}
	if !g.reached() && g.ticket == 0 {
		for _, s := range c.wanted {
			if s != g.stream && s.inbox.len() == 0 && !s.reading.quiet.Load() {
				s.reading.read()
			}
		}
	}
	return g.reached()
}

// await blocks until a goal is reached, or the owner has an error.
func (c *Channel) await(ctx context.Context, g goal) error {
	if g.ticket == 0 {
		defer c.forgetWanted()
	}
	if err := c.owner.Err(ctx); err != nil {
		if c.try(g) {
			return nil
		}
		return err
	}
	if c.poll(g, anyMisses) {
		return nil
	}
	for start := now(); ; {
		c.serveAll()
		if g.reached() {
			return nil
		}
		if err := c.owner.Err(ctx); err != nil {
			return err
		}
		c.armAll()
		select {
		case <-c.wake:
		case <-ctx.Done():
		}
		woken := now()
		c.charge(g.stream, woken-start)
		start = woken
	}
}

// A delay is a time of waiting for one stream, with no wait for another in between.
type delay struct {
	stream *Stream
	time   time.Duration
}

// charge adds to the time waited for a stream.
func (c *Channel) charge(s *Stream, d time.Duration) {
	s.waited.Add(int64(d))
	if c.latest.stream != s {
		c.latest = delay{stream: s}
	}
	if c.latest.time += d; c.latest.time > c.longest.time {
		c.longest = c.latest
	}
}

// WaitedLongest returns the peer for which the lock's holder has had its longest
// wait, or -1.
func (c *Channel) WaitedLongest() int {
	if s := c.longest.stream; s != nil {
		return s.peer
	}
	return -1
}

// poll tries for a goal without sleeping, until it is time to or it has missed so
// often, and reports whether it was reached.
func (c *Channel) poll(g goal, misses int) bool {
	polling := g.polling()
	if polling == PollMemory && c.sharing == 0 {
		looks := memoryLooks
		if c.brief > 0 {
			looks = briefLooks
		}
		for range looks {
			if c.try(g) {
				return true
			}
		}
	}
	if c.awaited.Store(g.stream); polling == NoPolling {
		return c.try(g)
	}
	h := c.host
	if h.resting.Load() > 0 {
		h.resting.Add(-1)
		return c.try(g)
	}
	start := now()
	reached, paid := c.spin(g, start, misses)
	c.charge(g.stream, now()-start)
	if rest := h.rest.Load(); !paid {
		h.rest.Store(min(2*rest+1, maxRest))
		h.resting.Store(rest)
	} else if rest > 0 {
		h.rest.Store(rest / 2)
	}
	return reached
}

// spin also reports whether polling was worth its while.
func (c *Channel) spin(g goal, start time.Duration, misses int) (reached, paid bool) {
	limit := pollFor
	if cpuquota.Limited() {
		limit = quotaPollFor
	}
	for last, missed := start, 1; missed <= misses; missed++ {
		if rawsock.Yield(); missed == 1 && g.polling() == PollMemory {
			if c.brief = max(c.brief-1, 0); now()-start > ranThread {
				c.brief = briefPolls
			}
		}
		if c.try(g) {
			return true, true
		}
		t := now()
		switch {
		case t-last > crowded:
			return false, false
		case t-start > limit:
			return false, limit < pollFor
		case missed%serveEvery == 0:
			// A chunk that is read early is copied twice. A sender must risk that, since
			// its peer may be a sender too.
			if c.runPosted(); g.ticket > 0 || c.serve != nil {
				c.serveAll()
			}
			c.share()
		case c.sharing > 0 || c.serve != nil && c.uses.Load() != c.seenUses:
			c.share()
		}
		if last = t; g.reached() {
			return true, true
		}
	}
	return false, true
}

// share lets other goroutines run, and notes whether any did.
func (c *Channel) share() {
	before := now()
	if c.serve == nil {
		runtime.Gosched()
	} else { // the user may want to start another operation
		c.mu.Unlock()
		runtime.Gosched()
		c.mu.Lock()
		c.seenUses = c.uses.Load()
	}
	if now()-before > ranAnother {
		c.sharing = sharedPolls
	} else {
		c.sharing = max(c.sharing-1, 0)
	}
}
