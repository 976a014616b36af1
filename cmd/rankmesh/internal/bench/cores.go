package bench

import (
	"context"
	"crypto/sha256"
	"os"
	"runtime"

	"github.com/rankmesh/rankmesh/client"
)

// DivideCores gives this rank its share of the cores among the ranks that run
// on the same kernel, as MPI's binding does, unless GOMAXPROCS is set. It never
// raises the number that Go chose from a CPU quota.
func DivideCores(ctx context.Context, c *client.Comm) error {
	kernel, err := os.ReadFile("/proc/sys/kernel/random/boot_id")
	if err != nil {
		host, _ := os.Hostname()
		kernel = []byte(host)
	}
	own := [][sha256.Size]byte{sha256.Sum256(kernel)}
	all := make([][sha256.Size]byte, c.Size())
	if err := client.Allgather(ctx, c, own, all, client.WithLabel(controlLabel)); err != nil {
		return err
	}
	sharing := 0
	for _, id := range all {
		if id == own[0] {
			sharing++
		}
	}
	if os.Getenv("GOMAXPROCS") == "" {
		runtime.GOMAXPROCS(max(1, min(runtime.GOMAXPROCS(0), runtime.NumCPU()/sharing)))
	}
	return nil
}
