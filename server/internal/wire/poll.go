package wire

import (
	"os"
	"runtime"
	"strings"
	"sync"
	"time"

	"github.com/rankmesh/rankmesh/internal/view"
)

const (
	// pollFor is a few round trips on a good network. A longer wait dwarfs the
	// cost of waking a thread.
	pollFor = 200 * time.Microsecond
	maxRest = 256
)

// A Poller keeps a waiting call's thread awake for a moment, because waking a
// thread takes longer than a small message does. It gives its core to anyone
// who wants it, and rests for more and more waits while polling does not pay.
// One goroutine at a time uses it.
type Poller struct {
	rest, resting int

	wake  <-chan struct{}
	found bool
	spin  func(fd uintptr) // p.spinOn, bound once
}

// Poll returns when c has something to read, wake has a value, or it is time
// to sleep.
func (p *Poller) Poll(c *Conn, wake <-chan struct{}) {
	if c.socket.raw == nil || underQuota() {
		return
	}
	if p.resting > 0 {
		p.resting--
		return
	}
	if p.spin == nil {
		p.spin = p.spinOn
	}
	p.wake, p.found = wake, false
	if c.socket.raw.Control(p.spin) == nil && p.found {
		p.rest /= 2
		return
	}
	p.rest = min(2*p.rest+1, maxRest)
	p.resting = p.rest / 2
}

func (p *Poller) spinOn(fd uintptr) {
	for start := time.Now(); time.Since(start) < pollFor; view.Yield() {
		runtime.Gosched()
		if len(p.wake) > 0 || view.Readable(fd) {
			p.found = time.Since(start) < 2*pollFor
			return
		}
	}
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
