// Package cpuquota tells whether polling would use up a limit on CPU time.
package cpuquota

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"github.com/prometheus/procfs"
)

// Limited reports whether the process has a CPU limit.
var Limited = sync.OnceValue(func() bool {
	self, err := procfs.Self()
	if err != nil {
		return false // there are no cgroups here
	}
	groups, _ := self.Cgroups() // unreadable means unknown, and so no limit
	mounts, _ := self.MountInfo()
	return hasQuota(groups, mounts)
})

// hasQuota looks at the process's cgroups of both versions, and at their ancestors
// as far as they are mounted, since a limit on any of them holds.
func hasQuota(groups []procfs.Cgroup, mounts []*procfs.MountInfo) bool {
	for _, m := range mounts {
		_, hasCPU := m.SuperOptions["cpu"]
		for _, g := range groups {
			var file string
			switch {
			case m.FSType == "cgroup2" && g.HierarchyID == 0:
				file = "cpu.max"
			case m.FSType == "cgroup" && hasCPU && slices.Contains(g.Controllers, "cpu"):
				file = "cpu.cfs_quota_us"
			default:
				continue
			}
			dir, err := filepath.Rel(m.Root, g.Path)
			for err == nil && filepath.IsLocal(dir) {
				if text, err := os.ReadFile(filepath.Join(m.MountPoint, dir, file)); err == nil && isQuota(string(text)) {
					return true
				} else if dir == "." {
					break
				}
				dir = filepath.Dir(dir)
			}
		}
	}
	return false
}

func isQuota(setting string) bool {
	return !strings.HasPrefix(setting, "max") && !strings.HasPrefix(setting, "-1")
}
