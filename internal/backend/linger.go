package backend

import "sync/atomic"

// lingering ends the rank of a finished run that still answers on its ports.
// It belongs to the process, since elastic.Idle is called without a rank.
var lingering atomic.Pointer[func()]

// Linger keeps a closed rank's ports open until StopLingering calls stop.
func Linger(stop func()) {
	if earlier := lingering.Swap(&stop); earlier != nil {
		(*earlier)()
	}
}

// Lingering reports whether a closed rank still answers.
func Lingering() bool { return lingering.Load() != nil }

// StopLingering closes that rank's ports and ends its registration.
func StopLingering() {
	if stop := lingering.Swap(nil); stop != nil {
		(*stop)()
	}
}
