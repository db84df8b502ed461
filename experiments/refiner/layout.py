"""Column indices of the float32 arrays that describe a scene to the ray caster.

World axes: x right, y down, z forward. The ground is y = 0.
"""

OBJECT_COUNT = 160
VIEW_COUNT = 3  # the reference and two sources
FRAME_COUNT = 6  # the maximum length of a sequence

UNUSED, BOX, ELLIPSOID, CYLINDER = -1, 0, 1, 2
SMOOTH, PATCHES, TILES, STRIPES, PATCHED_TILES, GRID = range(6)

# Columns of an object.
SHAPE = 0
CENTER = 1  # 3 values, at time 0
HALF_SIZE = 4  # 3 values
ROTATION = 7  # 9 values: object_from_world, row-major
VELOCITY = 16  # 3 values
COLOR = 19  # 3 values
SEED = 22
FREQUENCY = 23  # of the first texture octave, per meter
CONTRAST = 24
TEXTURE = 25
GLOSS = 26  # the reflected fraction of the radiance
POROSITY = 27  # above 0, the surface has holes, like foliage
PRIOR_ERROR = 28  # in log depth
PRIOR_OPACITY = 29  # below 1, the prior blends the object into its background
START_TIME = 30  # the object exists in [START_TIME, END_TIME)
END_TIME = 31
IS_THIN = 32
IS_DYNAMIC = 33
OBJECT_SIZE = 34

# Columns of a camera.
RAY_MATRIX = 0  # 9 values, row-major: maps (u, v, 1) to a world direction of unit depth
POSITION = 9  # 3 values
FOCAL = 12
TIME = 13
LIGHT = 14  # 3 values: a unit vector
SKY_COLOR = 17  # 3 values
CAMERA_SIZE = 20

# Channels of the rendered geometry.
DEPTH, PRIOR_DEPTH, THIN_MASK, DYNAMIC_MASK = range(4)
GEOMETRY_SIZE = 4

TILE_WIDTH, TILE_HEIGHT = 32, 8
