package survey

import (
	"fmt"
	"slices"
	"strings"
)

// drivers says how the served ranks' drivers reach them, with a line for each way.
func (r *Report) drivers() string {
	var ways []string
	for i := range r.Ranks {
		if way := r.Ranks[i].driver(); way != "" && !slices.Contains(ways, way) {
			ways = append(ways, way)
		}
	}
	var b strings.Builder
	for _, way := range ways[:min(len(ways), maxNames)] {
		fmt.Fprintf(&b, "%s: %s\n", list(r.where(func(k *Rank) bool { return k.driver() == way })), way)
	}
	return b.String()
}

func (r *Rank) driver() string {
	switch d := r.Status.GetDriver(); d.GetTransport() {
	case "":
		return ""
	case "shm":
		return "driven through shared memory"
	default:
		return "driven over gRPC, and not through shared memory: " + escape(d.GetNoSharedMemory())
	}
}
