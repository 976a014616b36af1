package bench

import (
	"context"
	"crypto/sha256"
	"os"
	"runtime"

	"github.com/rankmesh/rankmesh/client"
)

// DivideCores gives this rank its share of the cores among the ranks that run
// on the same kernel, and binds it to them if there are enough, as MPI does,
// unless GOMAXPROCS asks for another number. It never raises the number that Go
// chose from a CPU quota.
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
	sharing, index := 0, 0
	for rank, id := range all {
		if rank == c.Rank() {
			index = sharing
		}
		if id == own[0] {
			sharing++
		}
	}
	share := max(1, runtime.NumCPU()/sharing)
	if os.Getenv("GOMAXPROCS") == "" {
		runtime.GOMAXPROCS(min(runtime.GOMAXPROCS(0), share))
	}
	// A served rank would compete with its driver for the same cores.
	if sharing > 1 && sharing <= runtime.NumCPU() && runtime.GOMAXPROCS(0) == share && os.Getenv("RANKMESH_TARGET") == "" {
		bind(index, share)
	}
	return nil
}
