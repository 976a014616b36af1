package wire

import (
	"os"
	"runtime"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rankmesh/rankmesh/internal/view"
)

const (
	// pollFor covers a large chunk on a fast network. A longer wait dwarfs the
	// cost of waking a thread.
	pollFor = time.Millisecond
	// crowded is how late a poll must end to show that other work holds on to
	// the core. A thread that sleeps instead is woken ahead of such work.
	crowded = 2 * pollFor
	maxRest = 256
)

// A Poller keeps a thread awake for a moment while a call waits, because waking
// one takes longer than a small message does. It gives its core to anyone who
// wants it, and rests for more and more waits while polling does not pay.
//
// Go looks at its sockets only when no goroutine can run, so a poll must end
// when any link has work, and not only the awaited one.
type Poller struct {
	rest, resting atomic.Int32

	mu      sync.Mutex
	sockets atomic.Pointer[[]*socket] // the latest to be awaited
}

// Poll returns when the caller should block on wake, which c will lead to.
func (p *Poller) Poll(c *Conn, wake <-chan struct{}) {
	s := c.socket
	if s.raw == nil || underQuota() {
		return
	}
	if p.resting.Load() > 0 {
		p.resting.Add(-1)
		return
	}
	p.watch(s)
	s.poller.Store(p)
	// A reader that stands by polls for itself, which saves two system calls.
	if !s.standingBy.Swap(false) {
		runtime.Gosched()
		p.spin(wake)
	}
}

func (p *Poller) watch(s *socket) {
	if list := p.sockets.Load(); list != nil && slices.Contains(*list, s) {
		return
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	list := []*socket{s}
	if old := p.sockets.Load(); old != nil {
		list = append(list, (*old)[:min(len(*old), view.MaxPolled-1)]...)
	}
	p.sockets.Store(&list)
}

// spin returns when a link has work, wake has a value, or it is time to sleep.
func (p *Poller) spin(wake <-chan struct{}) {
	start := time.Now()
	var took time.Duration
	ready := p.ready(wake)
	for !ready && took < pollFor {
		view.Yield()
		runtime.Gosched()
		ready, took = p.ready(wake), time.Since(start)
	}
	rest := p.rest.Load() / 2
	if !ready || took > crowded {
		rest = min(2*p.rest.Load()+1, maxRest)
		p.resting.Store(rest / 2)
	}
	p.rest.Store(rest)
}

func (p *Poller) ready(wake <-chan struct{}) bool {
	if len(wake) > 0 {
		return true
	}
	var set view.PollSet
	for _, s := range *p.sockets.Load() {
		if !s.closed.Load() {
			set.Add(s.fd, s.full.Load())
		}
	}
	return set.Ready()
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
