package link

import (
	"time"

	pb "github.com/rankmesh/rankmesh/gen/rankmesh/v1"
)

const (
	maxTick         = 100 * time.Millisecond
	beatsPerTimeout = 5
)

// monitor sends heartbeats, gives the machine its time, and looks into stalled calls.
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
		m.update(func() {
			now := time.Now()
			if now.Sub(lastBeat) >= m.cfg.Timeout/beatsPerTimeout-tick/2 {
				lastBeat = now
				m.beat()
			}
			// Time by which a tick is late does not count, since this rank was not
			// listening, and after a long gap it starts afresh.
			if now.Sub(last) > m.cfg.Timeout/2 {
				m.machine.Paused()
			}
			m.listen(min(now.Sub(last), 2*tick))
			for _, c := range m.channels {
				m.watch(c, now)
			}
			last = now
		})
	}
}

// beat sends a heartbeat on every link, which also keeps idle flows alive in
// proxies. It echoes the peer's last one, advanced by the time that it lay
// here, so that the peer learns the round trip. mu is held.
func (m *Mesh) beat() {
	now := time.Since(m.start)
	var computing *float32
	if share, known := m.cfg.Computing(); known {
		computing = new(float32(share))
	}
	for _, p := range m.peers {
		if !m.up(p) {
			continue
		}
		l := p.link
		h := &pb.Heartbeat{SentNanos: int64(now), Lanes: l.laneCounts(), Computing: computing}
		if l.beat != 0 {
			h.EchoNanos = l.beat + int64(now-l.beatHeard)
		}
		l.post(&pb.Signal{Kind: &pb.Signal_Heartbeat{Heartbeat: h}})
	}
}

// hear notes a heartbeat. mu is held.
func (m *Mesh) hear(l *link, h *pb.Heartbeat) {
	l.beat, l.beatHeard = h.GetSentNanos(), time.Since(m.start)
	if h.GetEchoNanos() != 0 {
		l.roundTrip = max(0, l.beatHeard-time.Duration(h.GetEchoNanos()))
	}
	l.computing = h.Computing
	l.noteLaneCounts(h.GetLanes())
}

// listen says that this rank has listened for so long. Any byte is a sign of life,
// since on a full network a heartbeat may queue behind chunks. mu is held.
func (m *Mesh) listen(elapsed time.Duration) {
	for _, p := range m.peers {
		if !m.up(p) {
			continue
		}
		l := p.link
		if received := l.conn.Received.Load() + l.watchLanes(elapsed); received != l.received {
			l.received = received
			m.machine.Heard(p.rank)
		}
	}
	m.machine.Tick(elapsed)
}
