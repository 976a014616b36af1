package bench

import (
	"fmt"
	"os"
	"runtime/debug"
	"time"

	"github.com/rankmesh/rankmesh/internal/measure/procfs"
)

const heartbeatWait = 1200 * time.Millisecond

// A memoryMeter follows this process's peak resident memory. A nil one does nothing.
type memoryMeter struct{ baseline int }

func newMemoryMeter() (*memoryMeter, error) {
	debug.FreeOSMemory()
	resident, err := procfs.Memory(os.Getpid(), "VmRSS")
	if err != nil {
		return nil, fmt.Errorf("--memory needs Linux's /proc: %w", err)
	}
	return &memoryMeter{baseline: resident}, nil
}

// reset makes the peak the present size.
func (m *memoryMeter) reset() error {
	if m == nil {
		return nil
	}
	// A link refers to the last buffer that it sent until its next heartbeat.
	time.Sleep(heartbeatWait)
	debug.FreeOSMemory()
	if err := os.WriteFile("/proc/self/clear_refs", []byte("5"), 0); err != nil {
		return fmt.Errorf("--memory cannot reset the peak: %w", err)
	}
	return nil
}

func (m *memoryMeter) growth() (int, error) {
	if m == nil {
		return 0, nil
	}
	peak, err := procfs.Memory(os.Getpid(), "VmHWM")
	return peak - m.baseline, err
}
