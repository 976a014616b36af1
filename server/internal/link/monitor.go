package link

import (
	"time"

	pb "github.com/rankmesh/rankmesh/gen/rankmesh/v1"
)

const (
	maxTick         = 100 * time.Millisecond
	beatsPerTimeout = 5
)

// monitor sends heartbeats, accuses silent peers and looks into stalled calls.
func (m *Mesh) monitor() {
	tick := min(maxTick, m.cfg.Timeout/20)
	ticker := time.NewTicker(tick)
	defer ticker.Stop()
	last := time.Now()
	var lastBeat time.Time
	for {
		select {
		case <-ticker.C:
		case <-m.ctx.Done():
			return
		}
		m.cfg.Power.Wait()
		m.mu.Lock()
		now := time.Now()
		m.mendRing()
		if now.Sub(lastBeat) >= m.cfg.Timeout/beatsPerTimeout-tick/2 {
			lastBeat = now
			m.beat()
		}
		m.listen(now.Sub(last), tick)
		for _, c := range m.channels {
			m.watch(c, now)
		}
		m.mu.Unlock()
		last = now
	}
}

// mendRing keeps a link to the nearest rank on each side that has not left. mu
// is held.
func (m *Mesh) mendRing() {
	if m.goodbye != nil || m.Err() != nil {
		return
	}
	for _, step := range []int{-1, +1} {
		distance := 1
		for distance < len(m.cfg.Members) && m.left(m.neighbour(step*distance)) {
			distance++
		}
		if distance < len(m.cfg.Members) {
			m.need(m.neighbour(step * distance))
		}
	}
}

// beat sends a heartbeat on every link, which also keeps idle flows alive in
// proxies. It echoes the peer's last one, advanced by the time that it lay
// here, so that the peer learns the round trip. mu is held.
func (m *Mesh) beat() {
	now := time.Since(m.start)
	for _, p := range m.peers {
		if !p.up() {
			continue
		}
		h := &pb.Heartbeat{SentNanos: int64(now)}
		if l := p.link; l.beat != 0 {
			h.EchoNanos = l.beat + int64(now-l.beatHeard)
		}
		p.link.post(&pb.Signal{Kind: &pb.Signal_Heartbeat{Heartbeat: h}})
	}
}

// hear notes a heartbeat. mu is held.
func (m *Mesh) hear(l *link, h *pb.Heartbeat) {
	l.beat, l.beatHeard = h.GetSentNanos(), time.Since(m.start)
	if h.GetEchoNanos() != 0 {
		l.roundTrip = max(0, l.beatHeard-time.Duration(h.GetEchoNanos()))
	}
}

// listen accuses the peers from which no byte has come for too long. Time by
// which a tick is late does not count, since this rank was not listening, and
// after a long gap it starts afresh. mu is held.
func (m *Mesh) listen(elapsed, tick time.Duration) {
	paused := elapsed > m.cfg.Timeout/2
	for _, p := range m.peers {
		awaited := p.up() || p.link == nil && p.dialing && !m.left(p.rank) && m.Err() == nil
		if !awaited || p.suspect {
			continue
		}
		p.silent += min(elapsed, 2*tick)
		if p.link != nil {
			if _, received := p.link.conn.Traffic(); received != p.received {
				p.received, p.silent = received, 0
			}
		}
		switch {
		case paused:
			p.silent = 0
		case p.silent < m.cfg.Timeout:
		case p.link == nil && p.dialErr != nil:
			m.lose(p, "could not be reached for %v (%v)", m.cfg.Timeout, p.dialErr)
		case p.link == nil:
			m.lose(p, "has not answered a new connection for %v", m.cfg.Timeout)
		default:
			m.lose(p, "has been silent for %v", m.cfg.Timeout)
		}
	}
}
