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
		if m.goodbyes[m.neighbour(-1)] == nil {
			m.need(m.neighbour(-1)) // it has had a tick in which to dial us
		}
		if now.Sub(lastBeat) >= m.cfg.Timeout/beatsPerTimeout-tick/2 {
			lastBeat = now
			m.beat()
		}
		m.listen(now.Sub(last))
		for _, c := range m.channels {
			m.watch(c, now)
		}
		m.mu.Unlock()
		last = now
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

// listen accuses the peers from which no byte has come for too long. A long
// gap between ticks means that this rank was the one asleep, so it starts
// counting afresh. mu is held.
func (m *Mesh) listen(elapsed time.Duration) {
	paused := elapsed > m.cfg.Timeout/2
	for _, p := range m.peers {
		awaited := p.up() || p.link == nil && p.dialing && m.Err() == nil
		if !awaited || p.suspect {
			continue
		}
		p.silent += elapsed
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
		default:
			m.lose(p, "has been silent for %v", m.cfg.Timeout)
		}
	}
}
