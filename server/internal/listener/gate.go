package listener

import (
	"net"
	"net/http"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc/credentials"
)

// Limits bounds what strangers can take from a rank. A connection is a
// stranger until it shows a client certificate, a token or a valid hello, or
// makes a call that its being local allows.
type Limits struct {
	// Strangers is the most such connections on one port.
	Strangers int
	// Streams is the most calls that one may have open.
	Streams int
	// Bytes is the most that one may send in its life.
	Bytes int
	// Unread is the most bytes of replies that one may leave unread.
	Unread int
	// Silence is how long one may go without starting a call.
	Silence time.Duration

	_ struct{}
}

// LimitsFor returns the limits in docs/security.md for a job of that size. All
// its ranks may dial and probe at once, and are strangers until their hello.
func LimitsFor(size int) Limits {
	return Limits{Strangers: 256 + 2*size, Streams: 16, Bytes: 64 << 10, Unread: 256 << 10, Silence: 20 * time.Second}
}

// Limits on every caller.
const (
	maxMessageBytes = 4 << 20
	maxHeaderBytes  = 16 << 10
	maxStreams      = 16384
)

// A gate keeps one port's strangers within the limits.
type gate struct {
	limits   Limits
	policy   policy
	security credentials.TransportCredentials
	wrap     func(credentials.TransportCredentials) credentials.TransportCredentials
	takeLane func(net.Conn, credentials.AuthInfo, func()) (net.Conn, error)
	refusals *refusals

	mu        sync.Mutex
	strangers []*caller // oldest first
	closed    bool
}

// A caller is one accepted connection.
type caller struct {
	gate *gate
	raw  net.Conn
	// host is invalid on a Unix socket.
	host      netip.Addr
	certified bool

	trusted  atomic.Bool
	linked   atomic.Bool
	streams  atomic.Int32
	watchers atomic.Int32
	unread   atomic.Int64
	silence  *time.Timer // guarded by gate.mu
}

// admit never turns the newcomer away: it may be one of the job's own links,
// which strangers could otherwise lock out by filling the room.
func (g *gate) admit(raw net.Conn) *caller {
	c := &caller{gate: g, raw: raw}
	if addr, ok := raw.RemoteAddr().(*net.TCPAddr); ok {
		c.host = addr.AddrPort().Addr().Unmap()
	}
	g.mu.Lock()
	c.silence = time.AfterFunc(g.limits.Silence, c.expire)
	g.strangers = append(g.strangers, c)
	var victim *caller
	if len(g.strangers) > g.limits.Strangers {
		victim = g.victim()
		g.remove(victim)
	}
	closed := g.closed
	g.mu.Unlock()

	if victim != nil {
		victim.drop("connections", "too many connections have not authenticated")
	}
	if closed {
		c.leave()
		_ = raw.Close()
	}
	return c
}

// victim returns the oldest stranger from the host that has the most, so that
// a flood displaces only itself.
func (g *gate) victim() *caller {
	count, most := make(map[netip.Addr]int), 0
	for _, c := range g.strangers {
		count[c.host]++
		most = max(most, count[c.host])
	}
	return g.strangers[slices.IndexFunc(g.strangers, func(c *caller) bool { return count[c.host] == most })]
}

// remove reports whether c was still a stranger.
func (g *gate) remove(c *caller) bool {
	i := slices.Index(g.strangers, c)
	if i >= 0 {
		g.strangers = slices.Delete(g.strangers, i, i+1)
		c.silence.Stop()
	}
	return i >= 0
}

// close drops all strangers, now and to come.
func (g *gate) close() {
	g.mu.Lock()
	g.closed = true
	strangers := slices.Clone(g.strangers)
	g.mu.Unlock()
	for _, c := range strangers {
		c.leave()
		_ = c.raw.Close()
	}
}

// trackHTTP treats every connection to the metrics port as a stranger.
func (g *gate) trackHTTP(raw net.Conn, state http.ConnState) {
	if state == http.StateNew {
		g.admit(raw)
		return
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	i := slices.IndexFunc(g.strangers, func(c *caller) bool { return c.raw == raw })
	if i >= 0 && state == http.StateClosed {
		g.remove(g.strangers[i])
	} else if i >= 0 {
		g.strangers[i].silence.Stop() // from its first request on, the server's timeouts apply
	}
}

// leave gives up c's place among the strangers, and reports whether it had one.
func (c *caller) leave() bool {
	c.gate.mu.Lock()
	defer c.gate.mu.Unlock()
	return c.gate.remove(c)
}

// trust frees c from the limits on strangers.
func (c *caller) trust() {
	if !c.trusted.Swap(true) {
		c.leave()
	}
}

// heard restarts the clock on c's silence.
func (c *caller) heard() {
	c.gate.mu.Lock()
	defer c.gate.mu.Unlock()
	if slices.Contains(c.gate.strangers, c) {
		c.silence.Reset(c.gate.limits.Silence)
	}
}

func (c *caller) expire() {
	if c.watchers.Load() > 0 {
		c.heard()
	} else if c.leave() {
		c.drop("silence", "the connection has not authenticated and is silent")
	}
}

func (c *caller) drop(reason, detail string) {
	c.refused(reason, detail)
	_ = c.raw.Close()
}

func (c *caller) refused(reason, detail string) {
	c.gate.refusals.add(reason, c.raw.RemoteAddr(), detail)
}
