package drive

import (
	"sync/atomic"
	"time"
)

// BeatsPerTimeout is how many heartbeats each side sends in a failure timeout.
const BeatsPerTimeout = 8

// A Pulse notices that the other end of a session has fallen silent.
type Pulse struct{ missed atomic.Int32 }

// Heard records a sign of life.
func (p *Pulse) Heard() { p.missed.Store(0) }

// Watch reports true after a timeout of silence, or false once done is closed.
// It counts ticks rather than time, so a pause of its own process accuses
// nobody.
func (p *Pulse) Watch(timeout time.Duration, done <-chan struct{}) (silent bool) {
	ticker := time.NewTicker(timeout / BeatsPerTimeout)
	defer ticker.Stop()
	for {
		select {
		case <-done:
			return false
		case <-ticker.C:
			if p.missed.Add(1) > BeatsPerTimeout {
				return true
			}
		}
	}
}
