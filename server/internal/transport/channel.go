package transport

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rankmesh/rankmesh/internal/fault/outage"
	"github.com/rankmesh/rankmesh/internal/rawsock"
)

// takeOverAfter is how long a channel must be out of use before a goroutine takes
// over its I/O. Handing over after every call would cost more than a small call.
const takeOverAfter = 10 * time.Millisecond

// A Host is what a rank's channels share.
type Host struct {
	Poller rawsock.Poller
	Power  *outage.Switch

	// While other work holds on to the core, so many waits sleep without polling.
	rest, resting atomic.Int32
}

// An Owner is the layer above a channel. Its methods are called with the channel's
// lock held.
type Owner interface {
	// Err returns an error once calls must stop waiting. [Channel.Wake] follows it.
	Err(ctx context.Context) error
	// Deserted returns the error for a call that needs a stream that the peer has ended.
	Deserted(peer int) error
	// Broken says that one of a stream's paths has failed.
	Broken(peer int, err error)
	// Ended says that a stream has taken in all that will come.
	Ended(peer int)
	// Widen says that a stream would gain from having that many paths beside path 0.
	Widen(peer, paths int)
}

// A Channel is a set of streams that no other channel can hold up.
type Channel struct {
	host  *Host
	owner Owner

	progress atomic.Uint64 // chunks taken and sent
	awaited  atomic.Pointer[Stream]
	wake     chan struct{}

	// Work from goroutines that must not wait for the lock.
	postMu    sync.Mutex
	posted    []func()
	hasPosted atomic.Bool
	hurry     chan struct{}

	// For the goroutine that does the I/O between calls.
	uses       atomic.Uint64 // calls of Lock
	seenUses   uint64        // when it last looked
	served     atomic.Bool   // serve is set
	background atomic.Int32  // 0 if there is none, and over 1 if it must go round again

	mu              sync.Mutex
	streams         []*Stream
	writing         []*path   // with chunks in their outbox
	wanted          []*Stream // on which Peek found nothing
	news            bool      // a wanted stream has had a chunk, or some stream has ended
	sharing         int       // so many more polls will let other goroutines run
	brief           int       // so many more polls of memory will soon yield the core
	serve           func() (awaited *Stream)
	arming          bool   // that goroutine is at work, and will arm the paths
	latest, longest delay  // since Lock
	largeBytes      uint64 // sent in chunks that could be striped
	closing         bool
	recalled        bool
	unused          []func() // close the connections that Recall has taken from the paths
}

// NewChannel returns a channel with no streams.
func (h *Host) NewChannel(owner Owner) *Channel {
	return &Channel{host: h, owner: owner, wake: make(chan struct{}, 1), hurry: make(chan struct{}, 1)}
}

// NewStream adds a stream, which queues what is sent until path 0 is attached. It
// does not need the lock.
func (c *Channel) NewStream(peer int, traffic *Traffic) *Stream {
	s := &Stream{channel: c, peer: peer, traffic: traffic, factor: 1}
	s.writing = s.path(0)
	s.reading = s.writing
	c.post(func() {
		c.streams = append(c.streams, s)
		if s.closing = c.closing; c.recalled {
			c.Recall()
		}
	})
	return s
}

// Streams returns the streams. It needs the lock.
func (c *Channel) Streams() []*Stream { return c.streams }

// Lock gives the caller the use of the channel and its streams.
func (c *Channel) Lock() {
	c.uses.Add(1)
	c.mu.Lock()
	c.runPosted()
}

// Unlock ends that use.
func (c *Channel) Unlock() {
	c.forgetWanted()
	c.news = c.arming // a step that let the caller in must say again what it wants
	c.latest, c.longest = delay{}, delay{}
	if c.awaited.Load() != nil && c.serve == nil {
		c.awaited.Store(nil)
	}
	c.mu.Unlock()
}

func (c *Channel) forgetWanted() {
	for _, s := range c.wanted {
		s.wanted = false
	}
	c.wanted, c.news = c.wanted[:0], false
}

// Progress returns a number that grows while chunks move.
func (c *Channel) Progress() uint64 { return c.progress.Load() }

// Awaited returns the stream that the call in progress last waited for, or nil.
func (c *Channel) Awaited() *Stream { return c.awaited.Load() }

// Wake has the channel look at its paths and its owner again.
func (c *Channel) Wake() {
	signal(c.wake)
	c.resume()
}

func signal(c chan<- struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

// post has f run soon, with the lock, after all that was posted before.
func (c *Channel) post(f func()) {
	c.postMu.Lock()
	c.posted = append(c.posted, f)
	c.hasPosted.Store(true)
	c.postMu.Unlock()
	signal(c.hurry)
	c.Wake()
}

func (c *Channel) runPosted() {
	for c.hasPosted.Load() {
		c.postMu.Lock()
		work := c.posted
		c.posted = nil
		c.hasPosted.Store(false)
		c.postMu.Unlock()
		for _, f := range work {
			f()
		}
	}
}

// Serve is for a channel whose user makes no blocking calls. Whenever there is
// news, step runs with the lock, and returns the stream that it most waits for.
func (c *Channel) Serve(step func() (awaited *Stream)) {
	c.Lock()
	defer c.Unlock()
	c.serve = step
	c.served.Store(true)
	c.Wake()
}

// resume sees to it that all paths are served and armed once no call does that.
func (c *Channel) resume() {
	if c.background.Load() < 2 && c.background.Add(1) == 1 {
		go c.runBackground()
	}
}

func (c *Channel) runBackground() {
	for {
		c.background.Store(1)
		c.takeOver()
		c.arming = true
		c.serveAll()
		for c.serve != nil && c.step() {
		}
		c.armAll()
		c.arming = false
		c.mu.Unlock()
		if c.background.CompareAndSwap(1, 0) {
			return
		}
	}
}

// takeOver takes the lock once calls have stopped coming, or there is posted work.
func (c *Channel) takeOver() {
	for !c.served.Load() && !c.hasPosted.Load() && c.uses.Load() != c.seenUses {
		c.seenUses = c.uses.Load()
		select {
		case <-time.After(takeOverAfter):
		case <-c.hurry:
		}
	}
	c.mu.Lock()
	c.seenUses = c.uses.Load()
}

// step runs the user's step, and reports whether there has been news since.
func (c *Channel) step() bool {
	awaited := c.serve()
	c.awaited.Store(awaited)
	c.news = false
	if awaited != nil && c.poll(goal{stream: awaited}, anyMisses) {
		return true
	}
	c.serveAll()
	return c.news
}

// flush writes what it can. Of many paths it tries only those that have had news,
// since each try may be a system call.
func (c *Channel) flush() {
	if len(c.writing) == 0 {
		return
	}
	many := len(c.writing) > MaxPaths
	c.writing = slices.DeleteFunc(c.writing, func(p *path) bool {
		if !many || !p.quiet.Load() {
			p.flush()
		}
		p.writing = p.outbox.len() > 0 && !p.shut
		return !p.writing
	})
}

// serveAll does all the I/O that can be done.
func (c *Channel) serveAll() {
	c.runPosted()
	for _, s := range c.streams {
		s.readAll()
	}
	c.flush() // after reading, which may have opened a window
	if c.closing {
		c.streams = slices.DeleteFunc(c.streams, (*Stream).finished)
	}
}

func (c *Channel) armAll() {
	for _, s := range c.streams {
		for _, p := range s.paths {
			p.arm()
		}
	}
}

// Close ends every stream once what was sent on it has left, and drops what comes.
// It does not need the lock.
func (c *Channel) Close() {
	c.post(func() {
		c.closing = true
		for _, s := range c.streams {
			s.close()
		}
	})
}

// Recall ends all use of the memory that was passed to Send and Expect, and with it
// all I/O, since a chunk may be half read or written. The connections stay open
// until Drop, so that the peers do not take this for the cause. It needs the lock.
func (c *Channel) Recall() {
	c.recalled, c.writing = true, nil
	for _, s := range c.streams {
		s.expected, s.inbox, s.refused, s.ended = fifo[expectation]{}, fifo[*Incoming]{}, true, true
		for _, p := range s.paths {
			if conn, closed := p.conn, p.closed; conn != nil {
				c.unused = append(c.unused, func() { conn.Close(); closed() })
			}
			p.conn, p.lent, p.ended, p.shut = nil, nil, true, true
			p.outbox, p.early = fifo[*Outgoing]{}, fifo[*Incoming]{}
		}
	}
}

// Drop closes all connections, as soon as no call uses them. It does not need the lock.
func (c *Channel) Drop() {
	c.post(func() {
		c.Recall()
		for _, closeConn := range c.unused {
			closeConn()
		}
		c.unused = nil
	})
}
