class Shortcut:
    def __init__(self, *a):
        pass

    def find(self, call):
        return None

    def admit(self, *a):
        return None
