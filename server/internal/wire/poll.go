package wire

import (
	"math"
	"os"
	"runtime"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rankmesh/rankmesh/internal/rawsock"
)

const (
	// pollFor covers a large chunk on a fast network. A longer wait dwarfs the
	// cost of waking a thread.
	pollFor = time.Millisecond
	// crowded is how late a poll must end to show that other work holds on to
	// the core. A thread that sleeps instead is woken ahead of such work.
	crowded = 2 * pollFor
	maxRest = 256
	// A glance is counted in looks and not in time, since ranks may share the core.
	glanceMisses = 8
)

// A Poller keeps a thread awake for a moment while a call waits, because waking
// one takes longer than a small message does. It gives its core to anyone who
// wants it, and rests for more and more waits while polling does not pay.
//
// Go looks at its sockets only when no goroutine can run, so a poll serves all
// the links that calls have lately waited for or sent much on, and not only
// the awaited one.
type Poller struct {
	rest, resting atomic.Int32

	mu      sync.Mutex
	sockets atomic.Pointer[[]*socket] // the latest to be watched
}

// Fetch reads what has come on a connection that has been polled before, and
// lets it be handed on. It reports whether there was anything.
func (c *Conn) Fetch() bool {
	if c.socket.full.Load() || !c.socket.tryForReader() {
		return false
	}
	runtime.Gosched()
	return true
}

// Poll returns when the caller should block on wake, which c will lead to.
func (p *Poller) Poll(c *Conn, wake <-chan struct{}) { p.poll(c, wake, math.MaxInt) }

// Glance is a Poll that gives up once it has found nothing a few times.
func (p *Poller) Glance(c *Conn, wake <-chan struct{}) { p.poll(c, wake, glanceMisses) }

func (p *Poller) poll(c *Conn, wake <-chan struct{}, misses int) {
	if c.socket.raw == nil || underQuota() {
		return
	}
	if p.resting.Load() > 0 {
		p.resting.Add(-1)
		return
	}
	p.Watch(c)
	rest := p.rest.Load() / 2
	if !p.spin(c.socket, wake, misses) {
		rest = min(2*p.rest.Load()+1, maxRest)
		p.resting.Store(rest / 2)
	}
	p.rest.Store(rest)
}

// Watch has polls serve a connection too, in place of the one watched longest if
// there is no room.
func (p *Poller) Watch(c *Conn) {
	s := c.socket
	if s.raw == nil || underQuota() {
		return
	}
	if list := p.sockets.Load(); list != nil && slices.Contains(*list, s) {
		return
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	s.in.polled.Store(true)
	list := []*socket{s}
	if old := p.sockets.Load(); old != nil {
		list = append(list, (*old)[:min(len(*old), rawsock.MaxPolled-1)]...)
	}
	p.sockets.Store(&list)
}

// spin returns when wake has a value or it is time to sleep, and reports whether
// polling has paid.
func (p *Poller) spin(awaited *socket, wake <-chan struct{}, misses int) bool {
	start := time.Now()
	var elapsed time.Duration
	found := nothing // as Fetch has just seen
	for first := true; ; first = false {
		if found == nothing {
			if misses--; misses < 0 {
				return true
			}
			rawsock.Yield()
		}
		if first && awaited.tryForReader() {
			found = nudged // most waits end so, and need not ask about the others
		} else if found = p.look(); found == forScheduler {
			return true
		}
		runtime.Gosched()
		before := elapsed
		switch elapsed = time.Since(start); {
		case elapsed-before > crowded:
			return false
		case len(wake) > 0:
			return true
		case elapsed > pollFor:
			return found == nudged
		}
	}
}

// A finding is the result of one look at the sockets.
type finding int

const (
	nothing      finding = iota
	nudged               // a reader has work, and has been told
	forScheduler         // a goroutine has work, and only Go can wake it
)

func (p *Poller) look() finding {
	var set rawsock.PollSet
	var asked [rawsock.MaxPolled]*socket
	n := 0
	for _, s := range *p.sockets.Load() {
		if !s.closed.Load() {
			set.Add(s.fd, s.full.Load())
			asked[n], n = s, n+1
		}
	}
	found := nothing
	if !set.Ask() {
		return found
	}
	for i, s := range asked[:n] {
		readable, writable := set.Answer(i)
		if writable || readable && !s.in.watched.Load() {
			found = forScheduler
		} else if readable {
			Signal(s.in.nudge)
			found = max(found, nudged)
		}
	}
	return found
}

// underQuota reports whether the container has a CPU limit. Polling would use
// it up, and then the whole container would pause.
var underQuota = sync.OnceValue(func() bool {
	for _, file := range []string{"/sys/fs/cgroup/cpu.max", "/sys/fs/cgroup/cpu/cpu.cfs_quota_us"} {
		if text, err := os.ReadFile(file); err == nil {
			return isQuota(string(text))
		}
	}
	return false
})

func isQuota(setting string) bool {
	return !strings.HasPrefix(setting, "max") && !strings.HasPrefix(setting, "-1")
}
